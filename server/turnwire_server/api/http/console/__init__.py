"""The console: pages for the person on call and the person who approves.

A page is rendered here from the answers of public RPCs, made as its visitor. Its forms are sent by the browser straight
to those RPCs, so the console has no right of its own.
"""
