"""The APIs that clients speak. Each turns a body into a conversation, and updates into a reply."""
