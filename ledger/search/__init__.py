"""Finding nodes by filters, by their text, or by a value or file that they held."""
