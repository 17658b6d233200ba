"""`kvferry demo`: one document, answered cold, by hand-off and from the store."""
