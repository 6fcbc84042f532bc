"""Version checks and workarounds that let torch, FBGEMM and TorchRec load on any host."""
