import os.path


def title(name):
    return os.path.basename(name).capitalize()
