"""PyTorch's own operator and module samples, rescued, and compared with the healthy device."""
