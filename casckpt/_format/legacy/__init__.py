"""Turns what formats 1 and 2 stored into today's types. A save in a store of format 3 calls none of it."""
