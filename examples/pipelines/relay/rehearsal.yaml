design: Add greet(name) to greet.py. A blank name greets the world. Test both cases in test_greet.py.
build:
  text: Added greet() and its tests, as designed.
  files:
    greet.py: |
      def greet(name):
          return f"Hello, {name.strip() or 'world'}!"
    test_greet.py: |
      import unittest

      from greet import greet


      class GreetTest(unittest.TestCase):
          def test_names(self):
              self.assertEqual([greet("Ada"), greet(" ")], ["Hello, Ada!", "Hello, world!"])
review:
  text: It follows the design, and both cases are tested.
  outputs: {verdict: pass, findings: []}
