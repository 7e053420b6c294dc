"""Finding nodes by filters (`nodes`), by their text (`text`), or by a value or file that they held (`locate`)."""
