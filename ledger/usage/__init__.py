"""What tasks used and how they did: tokens, money, time and scores."""
