"""What all layers share: the operating system, the user's input, and what is shown or kept secret."""
