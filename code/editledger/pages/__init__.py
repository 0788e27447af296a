"""What people read: one story of blocks, drawn for the terminal, for Markdown and for the site."""
