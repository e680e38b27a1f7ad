pytest_plugins = ["adpipe.testing.fixtures"]
