"""Every patch of a library, with the version that needs it. Each has a test that fails without."""
