"""The studies that this method is usually put through."""
