"""What is stored: object names, packs, manifests and the tree inside them."""
