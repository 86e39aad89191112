// scripts/lint runs eslint at the top of the checkout, where these patterns start.

import js from "@eslint/js";
import { defineConfig } from "eslint/config";
import globals from "globals";
import typescript from "typescript-eslint";

export default defineConfig(
  // The link to node/src.
  { ignores: ["clients/openclaw/client"] },
  js.configs.recommended,
  { languageOptions: { globals: globals.nodeBuiltin }, rules: { curly: "error", eqeqeq: "error" } },
  {
    files: ["clients/node/src/*.ts", "clients/openclaw/*.{js,ts}"],
    extends: [typescript.configs.strictTypeChecked],
    languageOptions: { parserOptions: { projectService: true } },
    rules: {
      "@typescript-eslint/no-confusing-void-expression": ["error", { ignoreArrowShorthand: true }],
      "@typescript-eslint/restrict-template-expressions": ["error", { allowNullish: true }],
    },
  },
  { files: ["clients/node/test/*.{ts,mts}"], extends: [typescript.configs.strict] },
);
