"""editledger's side of each row. Each function runs in a process of its own."""
