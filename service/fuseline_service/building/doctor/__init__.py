"""What `fuseline doctor` checks. The checks run in a child, because a bad kernel can crash it."""
