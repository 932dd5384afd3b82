/** The suites that need a server. Node gives each test file a process, so they come through this one to share it. */

import "./client.suite.js";
import "./following.suite.js";
import "./verbs.suite.js";
