"""Times every command of every model and of its peer, on inputs that no setting was tuned on."""
