# The prefixes are those of cloud_tier/coldfold_storage/layout.py. tests/infra checks these policies against real requests.

locals {
  agent_prefixes = ["submits", "recipes", "listings", "receipts", "data", "probes", "agents"]
  job_prefixes   = ["heartbeats", "runs", "tables", "slots", "reports"]

  create_only = {
    Null = {
      "s3:if-none-match" = "false"
      # Others must be able to read the object at once: under no key of the writer's, in no offline class.
      "s3:x-amz-server-side-encryption-customer-algorithm" = "true"
      "s3:x-amz-server-side-encryption-aws-kms-key-id"     = "true"
    }
    StringNotEquals = { "s3:x-amz-storage-class" = ["GLACIER", "DEEP_ARCHIVE"] }
  }

  # With no condition on the prefix: S3 says "not found" only to those who may list, and "denied" to others.
  list_bucket = {
    Sid      = "List"
    Effect   = "Allow"
    Action   = ["s3:ListBucket"]
    Resource = [aws_s3_bucket.this.arn]
  }

  # For `coldfold doctor`.
  read_settings = {
    Sid    = "ReadSettings"
    Effect = "Allow"
    Action = [
      "s3:GetBucketAcl",
      "s3:GetBucketObjectLockConfiguration",
      "s3:GetBucketPolicyStatus",
      "s3:GetBucketPublicAccessBlock",
      "s3:GetBucketVersioning",
      "s3:GetLifecycleConfiguration",
    ]
    Resource = [aws_s3_bucket.this.arn]
  }

  # Other systems' containers may contain this system's blocks. Their listings (file names) stay unreadable.
  agent_statements = {
    for system in var.systems : system => [
      local.list_bucket,
      local.read_settings,
      {
        Sid    = "Read"
        Effect = "Allow"
        Action = ["s3:GetObject"]
        Resource = formatlist("${local.objects}%s", concat(
          ["config", "configs/*", "keys/*", "commits/*", "runs/*", "slots/*", "data/*", "submits/*", "agents/*"],
          formatlist("%s/${system}/*", ["recipes", "listings", "receipts", "probes"]),
        ))
      },
      {
        Sid       = "CreateOwn"
        Effect    = "Allow"
        Action    = ["s3:PutObject"]
        Resource  = formatlist("${local.objects}%s/${system}/*", local.agent_prefixes)
        Condition = local.create_only
      },
    ]
  }

  statements = {
    jobs = [
      local.list_bucket,
      {
        Sid    = "ReadAllButKeysAndListings"
        Effect = "Allow"
        Action = ["s3:GetObject"]
        Resource = concat(
          ["${local.objects}config"],
          formatlist("${local.objects}%s/*", concat(local.job_prefixes, ["configs", "commits", "submits", "recipes", "receipts", "data", "agents"])),
        )
      },
      {
        Sid       = "Create"
        Effect    = "Allow"
        Action    = ["s3:PutObject"]
        Resource  = formatlist("${local.objects}%s/*", concat(local.job_prefixes, ["commits", "data/_gc"]))
        Condition = local.create_only
      },
      # Not DeleteObjectVersion, so an administrator can undo this for deleted_version_days.
      {
        Sid      = "Delete"
        Effect   = "Allow"
        Action   = ["s3:DeleteObject"]
        Resource = formatlist("${local.objects}%s/*", concat(local.job_prefixes, local.agent_prefixes))
      },
    ]

    metrics = [
      local.list_bucket,
      {
        Sid      = "ReadState"
        Effect   = "Allow"
        Action   = ["s3:GetObject"]
        Resource = formatlist("${local.objects}%s", ["config", "commits/*", "runs/*", "submits/*", "reports/*", "agents/*"])
      },
    ]

    administrator = [
      local.list_bucket,
      local.read_settings,
      merge(local.list_bucket, { Sid = "ListVersions", Action = ["s3:ListBucketVersions"] }),
      {
        Sid      = "ObjectsAndTheirVersions"
        Effect   = "Allow"
        Action   = ["s3:GetObject", "s3:GetObjectVersion", "s3:PutObject", "s3:DeleteObject", "s3:DeleteObjectVersion"]
        Resource = ["${local.objects}*"]
      },
    ]
  }
}
