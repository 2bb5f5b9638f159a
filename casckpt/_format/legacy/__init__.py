"""Turns what formats 1 and 2 stored into today's types. Nothing else knows that those formats existed."""
