"""What the service does for a request, whichever transport it came by."""
