"""The `history` sink, its command and its routes. Every command imports this, so it is empty."""
