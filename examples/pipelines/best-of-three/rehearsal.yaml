attempt: # the first is wrong for an even count, and never passes `verify`
  files:
    median.py: |
      def median(numbers):
          return sorted(numbers)[len(numbers) // 2]
attempt[1]:
  files:
    median.py: |
      def median(numbers):
          ordered, middle = sorted(numbers), len(numbers) // 2
          return (ordered[middle] + ordered[~middle]) / 2
attempt[2]:
  files:
    median.py: |
      from statistics import median
finalists: real
judge: {text: Both are right; the second uses the standard library., outputs: {winner: 2}}
adopt: real
