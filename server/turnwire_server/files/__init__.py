"""Reads documents and images, in processes of their own that customers take turns to use."""
