"""The other side of each row. Nothing here imports editledger: inputs arrive as files."""
