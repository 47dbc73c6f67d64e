"""Call a policy and read its output. Each way of calling one is a `Convention`, which is an `Actor`."""
