"""Who is told when something fails, and what follows."""
