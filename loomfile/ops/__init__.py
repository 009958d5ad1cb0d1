"""What a user can do, apart from how they ask for it."""
