"""Say how to install the packages that the recipes need."""


def missing_extra(error: ModuleNotFoundError) -> ModuleNotFoundError:
    """The same error, in one line with the install command."""
    message = f'The recipes need {error.name}. In a clone of pallas-zoo, run: pip install ".[recipes]"'
    return ModuleNotFoundError(message, name=error.name)
