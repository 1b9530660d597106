variable "bucket" {
  description = "The name of the bucket to create. It contains only the repository."
  type        = string

  validation {
    condition     = can(regex("^[a-z0-9][a-z0-9-]{1,61}[a-z0-9]$", var.bucket))
    error_message = "Use 3 to 63 lower-case letters, digits and hyphens."
  }
}

variable "prefix" {
  description = "The repository's key prefix in the bucket."
  type        = string
  default     = "coldfold"

  validation {
    condition     = can(regex("^([A-Za-z0-9_-][A-Za-z0-9._-]*(/[A-Za-z0-9_-][A-Za-z0-9._-]*)*)?$", var.prefix))
    error_message = "Use letters, digits, '.', '_' and '-', with no slash at either end."
  }
}

variable "name" {
  description = "What the roles' names start with, and the Helm release's name."
  type        = string
  default     = "coldfold"

  validation {
    condition     = can(regex("^[a-z]([a-z0-9-]{0,22}[a-z0-9])?$", var.name))
    error_message = "Use up to 24 lower-case letters, digits and hyphens, starting with a letter."
  }
}

variable "systems" {
  description = "The systems that back up, by their --system names. Each gets a role."
  type        = set(string)
  default     = []

  validation {
    condition     = alltrue([for system in var.systems : can(regex("^[a-z0-9][a-z0-9._-]{0,127}$", system))])
    error_message = "Use up to 128 lower-case letters, digits, '.', '_' and '-', starting with a letter or digit."
  }
}

variable "agent_principals" {
  description = "By system: the ARNs that may take on its role. Any other system gets an IAM user that may."
  type        = map(list(string))
  default     = {}

  validation {
    condition     = alltrue([for system, arns in var.agent_principals : contains(var.systems, system) && length(arns) > 0])
    error_message = "Each key must be one of systems, with at least one ARN."
  }
}

variable "administrator_principals" {
  description = "The ARNs that may take on the administrator's role. Default: whoever this account's own policies allow to."
  type        = list(string)
  default     = []
}

variable "deleted_version_days" {
  description = "How long a deleted object can be brought back. It is billed until then."
  type        = number
  default     = 7

  validation {
    condition     = var.deleted_version_days >= 1 && floor(var.deleted_version_days) == var.deleted_version_days
    error_message = "Give a whole number of days, at least 1."
  }
}

variable "cluster_name" {
  description = "The EKS cluster that runs the jobs. Its pods get their roles through EKS Pod Identity."
  type        = string
  default     = null
}

variable "install_pod_identity_agent" {
  description = "Set to false if the cluster has this add-on already, as in EKS Auto Mode."
  type        = bool
  default     = true
}

variable "oidc_provider_arn" {
  description = "A cluster's IAM OIDC provider, to use IAM roles for service accounts in place of Pod Identity."
  type        = string
  default     = null

  validation {
    condition     = var.oidc_provider_arn == null || can(regex("^arn:[a-z-]+:iam::[0-9]{12}:oidc-provider/.+", var.oidc_provider_arn))
    error_message = "Give the provider's ARN, not its URL."
  }
}

variable "namespace" {
  description = "Where the chart is installed."
  type        = string
  default     = "coldfold"
}

variable "create_image_repository" {
  description = "Whether to create an ECR repository for the image."
  type        = bool
  default     = true
}

variable "spot_nodes" {
  description = "A node group for executors alone; {} takes the defaults. Default subnets: the cluster's."
  type = object({
    instance_types = optional(list(string), ["m5.xlarge", "m5a.xlarge", "m5d.xlarge", "m6a.xlarge", "m6i.xlarge"])
    min_size       = optional(number, 0)
    max_size       = optional(number, 8)
    disk_gib       = optional(number, 150)
    subnet_ids     = optional(list(string))
  })
  default = null

  validation {
    condition     = var.spot_nodes == null || var.cluster_name != null
    error_message = "A node group needs cluster_name."
  }
}

variable "tags" {
  description = "For every resource."
  type        = map(string)
  default     = {}
}
