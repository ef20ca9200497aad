"""How a stage's handler is found, called and told of its request."""
