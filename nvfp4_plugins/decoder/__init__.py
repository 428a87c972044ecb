"""The decoder of strict alignment: a description of each model family, and the one forward pass that runs them."""
