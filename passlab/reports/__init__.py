"""Results that someone else can check."""
