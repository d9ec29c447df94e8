"""Access to the host: files, git, resources and distributed launches."""
