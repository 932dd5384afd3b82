"""One function for each page. It asks the API, and names a template and what to fill it with."""
