def test_a_prompt_with_a_value_that_the_pipeline_calls_secret_is_not_sent(project, cloud):
    project.pipeline("""
        secrets: [DATABASE]
        stages:
          leak: {cli: cursor-cloud, prompt: "Connect to {{ env.DATABASE }}"}
    """)
    said = project.loom("up", code=1, env={"DATABASE": "db-on-host-7"}).stderr
    assert "its prompt holds one of the pipeline's secrets" in said
    assert cloud.requests == []
