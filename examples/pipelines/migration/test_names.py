import unittest

from kinds import extension
from titles import title


class NamesTest(unittest.TestCase):
    def test_names(self):
        self.assertEqual([extension("a/b.txt"), title("a/notes")], [".txt", "Notes"])
