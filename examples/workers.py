from sandbox_run import Sandbox

# Each worker has its own view of this directory, no network and none of your keys.
with Sandbox(profile="ci", copy_on_write=True) as api, Sandbox(profile="ci", copy_on_write=True) as web:
    api.shell("echo 'GET /users' > api.txt", check=True)
    web.shell("echo '<h1>Users</h1>' > web.html", check=True)
    print(web.shell("cat api.txt ~/.ssh/id_ed25519").stderr)  # neither is there
for worker in api, web:
    print(worker.diff())
    worker.apply()
