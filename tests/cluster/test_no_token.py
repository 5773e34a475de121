def test_a_cluster_with_no_token_is_joined_only_when_the_user_says_so(network):
    network.ray_environment["RAY_AUTH_MODE"] = "disabled"
    network.start_head(1)
    run = f"ags.run(ags.tool(abs), [-3], address={network.address!r})"
    source = f"import agentsched as ags; print({run}.outputs)"
    assert "Set RAY_AUTH_MODE=disabled" in network.python("-c", source).communicate()[1]
    told = network.environment | {"RAY_AUTH_MODE": "disabled"}
    assert network.result(network.python("-c", source, env=told)) == [3]
