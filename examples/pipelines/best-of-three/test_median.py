import unittest

from median import median


class MedianTest(unittest.TestCase):
    def test_odd_and_even_counts(self):
        self.assertEqual([median([3, 1, 2]), median([4, 1, 3, 2])], [2, 2.5])
