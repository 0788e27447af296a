"""Time editledger beside the tools that people use now, and check that the results agree."""
