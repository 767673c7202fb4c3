"""What goes into each step, and which KV pages it uses. Nothing here touches a tensor."""
