- task: Show a welcome on the home page
  status: verified
- task: Add an About page, linked from the home page
  status: open
- task: Add a search box that finds pages by title
  status: open
- task: Keep crawlers out of /drafts
  status: open
