def pytest_configure(config):
    """As a plugin, the fixtures are shared with the other packages, so the audit is made only once."""
    config.pluginmanager.import_plugin("small_audit")
