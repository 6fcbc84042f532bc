"""Files through which the ranks exchange, regroup and write data that exceeds their memory."""
