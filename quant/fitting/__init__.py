"""What the techniques of `auto` work on, and the interface that they share."""
