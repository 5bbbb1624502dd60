"""`pppo report`: tables, charts and a page from finished runs."""
