"""The Python API: one function for each command. Only this part writes the record."""
