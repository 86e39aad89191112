// Two workers change one project at once, each in a sandbox and a copy of its own. Then both are merged.
import { Sandbox } from "sandbox-run";

async function work(part) {
  const box = await Sandbox.open({ profile: "ci", copy_on_write: true });
  const { stdout } = await box.shell(`echo done > ${part}.txt; ls ~/.ssh 2>&1`);
  await box.close();
  console.log(stdout, await box.diff());
  await box.apply();
}
await Promise.all(["api", "web"].map(work));
