"""Completing texts and chats, whichever protocol asks for them."""
