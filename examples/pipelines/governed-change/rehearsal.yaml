scout: total() is at cart.py:1, and nothing else calls it.
scout[1]: There are no tests.
scout[2]: Callers outside pass one argument, so the discount has to be optional.
plan:
  - {text: Add an optional discount to total()., outputs: {files: [cart.py]}}
  - {text: "Add an optional discount to total(), and test it.", outputs: {files: [cart.py, test_cart.py]}}
sign-off:
  - {approve: false, text: It needs tests.}
  - {approve: true}
change.build:
  - text: Added the discount, and some notes.
    files:
      NOTES.md: Not in the approved list, so this reply is sent back.
      cart.py: |
        def total(prices, discount=0):
            return sum(prices) * (100 - discount) / 100
      test_cart.py: |
        import unittest

        from cart import total


        class TotalTest(unittest.TestCase):
            def test_discount(self):
                self.assertEqual(total([60, 40], 25), 75)
  - text: Added the discount.
    files: {NOTES.md: null}
  - text: A discount out of range is refused.
    files:
      cart.py: |
        def total(prices, discount=0):
            if not 0 <= discount <= 100:
                raise ValueError("a discount is from 0 to 100")
            return sum(prices) * (100 - discount) / 100
change.review:
  - outputs: {verdict: revise, findings: [A discount of 150 gives a negative total; raise ValueError.]}
  - outputs: {verdict: pass, findings: []}
