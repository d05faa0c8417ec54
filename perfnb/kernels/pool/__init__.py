"""Max-pooling over two dimensions."""
