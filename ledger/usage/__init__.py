"""What tasks used: tokens and time."""
